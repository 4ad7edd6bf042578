"""Who may call what. Decisions are pure functions of the rules and the call."""
