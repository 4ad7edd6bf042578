"""What a large catalogue of tools costs to start, list and call.

Each catalogue gets its own gateway, which is asked for its tools in every format. Each tool is then called once with
its own example. Memory is the peak of the resident set.
"""
