"""The example deployment at work: a sales service, and a scripted agent that calls it through a gateway."""
