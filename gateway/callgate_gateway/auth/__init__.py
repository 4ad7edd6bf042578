"""Who is calling: keys, and an identity provider's tokens."""
