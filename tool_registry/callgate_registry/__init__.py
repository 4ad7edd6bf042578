"""What tools exist: their definitions, schemas and routes. Never imports the gateway."""
