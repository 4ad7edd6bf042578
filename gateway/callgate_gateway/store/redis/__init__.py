"""The store of a fleet.

A transaction runs in the gateway, against a cache of the values that this process saw last. One script then checks that
they are still current and applies the writes, or returns the current ones for the transaction to run again. With a
current cache, which is the usual case, that costs one round trip.

    store.py       the `Store`: one batch queue for each scope in use, and the check of the server
    queue.py       a scope's transactions: sent in batches, and repeated until their fate is known
    batch.py       transactions turned into the script's arguments, and its reply turned back
    transact.lua   the script
    client.py      the connection: one server, Sentinel or Cluster
"""
