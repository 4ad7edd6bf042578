# These hold for every agent and tool, including those that you add later. They grant nothing.
rules:
  - id: approve-irreversible
    decision: require_approval
    when: tool.effect == "irreversible" || "destructive" in tool.labels
    message: It may not be possible to undo this.

  # It holds nothing until a tool is marked `untrusted`, as one that reads mail or web pages should be.
  - id: approve-injected-targets
    decision: require_approval
    when: size(call.untrusted_targets) > 0
    message: Text from a third party may have steered this call.

limits:
  - {id: steps, per: run, calls: 1000}
  - {id: pace, per: agent, calls: 600, window: 1m}
