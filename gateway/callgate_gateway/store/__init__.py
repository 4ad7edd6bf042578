"""State that outlives a call. Guards hold the logic; a store only makes their transactions atomic."""
