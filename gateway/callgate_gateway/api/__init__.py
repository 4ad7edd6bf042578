"""The ways in. An endpoint only translates: it reads a request into a call, and writes the call back as an answer."""
