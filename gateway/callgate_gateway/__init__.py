"""The Callgate server. Internal: the only public import is `callgate`."""
