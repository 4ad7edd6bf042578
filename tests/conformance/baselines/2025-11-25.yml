# What the gateway is expected to fail, and why. An entry that passes fails the run.
server:
  - completion-complete  # Completion is for prompts and resources, which are not served.
  - resources-list  # Resources are not served.
  - resources-read-text  # Resources are not served.
  - resources-read-binary  # Resources are not served.
  - resources-templates-read  # Resources are not served.
  - prompts-list  # Prompts are not served.
  - prompts-get-simple  # Prompts are not served.
  - prompts-get-with-args  # Prompts are not served.
  - prompts-get-embedded-resource  # Prompts are not served.
  - prompts-get-with-image  # Prompts are not served.
  - resources-subscribe  # Resources are not served.
  - resources-unsubscribe  # Resources are not served.
# The suite also runs server-sse-polling, but does not score it. It fails: a broken stream cannot be resumed.
