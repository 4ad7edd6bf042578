"""The record of every call: what is stored, how secrets are kept out of it, and how it is read."""
