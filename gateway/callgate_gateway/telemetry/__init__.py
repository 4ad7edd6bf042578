"""What the gateway tells the systems that watch it: metrics, spans and webhooks."""
