# A call needs a matching allow, and any matching deny wins. Order never matters.
rules:
  - id: readers-read
    decision: allow
    roles: [reader]
    upstreams: [sales]
    effects: [read]

  - id: small-refunds
    decision: allow
    roles: [support]
    tools: [refund]
    when: args.amount <= 100
    message: An agent may refund up to 100 dollars. A larger refund is for a person to make.

  - id: support-ships
    decision: allow
    roles: [support]
    tools: [set_shipping]

  # These act only on the agent's own run. No pattern grants gate_rollback, which sends writes: it must be named.
  - id: long-tasks
    decision: allow
    roles: [support]
    tools: [gate_status, gate_wait, gate_plan, gate_finish_step, gate_rollback]

  # No arguments could get past this rule, so agents are not even shown these tools.
  - id: no-personal-data
    decision: deny
    when: '"personal_data" in tool.labels'
    message: Agents may not read personal data in bulk.

  # On trial: it stops nothing yet. `callgate policy replay` says what it would have stopped.
  - id: look-before-refunding
    decision: deny
    shadow: true
    tools: [refund]
    when: '!("get_order" in run.succeeded)'
    message: Look at the order with get_order first.

limits:
  - id: daily-refunds
    per: agent
    tools: [refund]
    sum: {of: args.amount, max: 500}
    window: 1d

# `callgate policy test` runs these.
tests:
  - {agent: analyst, tool: query_sales, args: {date: 2024-09-01, region: east}, expect: allow}
  - {agent: analyst, tool: export_customers, expect: deny, rule: no-personal-data}
  - {agent: analyst, tool: refund, args: {order_id: 1042, amount: 101}, expect: deny}
  - {agent: analyst, tool: set_shipping, args: {order_id: 1042, shipping: express}, expect: allow}
  - {agent: analyst, tool: gate_rollback, expect: allow, rule: long-tasks}
  - name: a small refund waits for a person
    agent: analyst
    tool: refund
    args: {order_id: 1042, amount: 100}
    expect: require_approval
    rule: approve-irreversible
  - name: reading does not bring refunding with it
    agent: visitor
    roles: [reader]
    tool: refund
    args: {order_id: 1042, amount: 1}
    run: {succeeded: [get_order]}
    expect: deny
  - name: the person is told when only a third party named the order
    agent: analyst
    tool: refund
    args: {order_id: 1042, amount: 100}
    call: {untrusted_targets: ["1042"]}
    expect: require_approval
    rule: approve-injected-targets
  - name: an approval cannot make a large refund possible, whoever named the order
    agent: analyst
    tool: refund
    args: {order_id: 1042, amount: 101}
    call: {untrusted_targets: ["1042"]}
    expect: deny
