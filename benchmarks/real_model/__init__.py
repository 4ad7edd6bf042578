"""What a real model does with and without Callgate. See README.md in this folder."""
