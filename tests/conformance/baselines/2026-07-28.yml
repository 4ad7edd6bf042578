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
  - sep-2164-resource-not-found  # Resources are not served.
  - input-required-result-non-tool-request  # It asks for a prompt, and prompts are not served.
  - caching:sep-2549-prompts-list-caching-hints  # Prompts are not served.
  - caching:sep-2549-resources-list-caching-hints  # Resources are not served.
  - caching:sep-2549-resources-templates-list-caching-hints  # Resources are not served.
# The suite also runs tasks-*, but does not score them. They fail: the tasks extension is not served.
