"""The store of a fleet.

A plan runs in the gateway, against the values that this process saw last. One script then checks that they are still
current and applies the plan's writes, or returns the current ones for the plan to run again. A good guess, which is
the usual case, costs one round trip.

    store.py       the `Store`: one lane for each scope in use, and the check of the server
    lane.py        a scope's transactions: sent in batches, and repeated until their fate is known
    batch.py       plans turned into the script's arguments, and its reply turned back
    transact.lua   the script
    client.py      the connection: one server, Sentinel or Cluster
"""
