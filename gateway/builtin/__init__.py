"""Tools that the gateway itself serves. Policy grants them like any other."""
