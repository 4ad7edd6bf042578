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

  # No arguments could get past this rule, so agents are not even shown these tools.
  - id: no-personal-data
    decision: deny
    when: '"personal_data" in tool.labels'
    message: Agents may not read personal data in bulk.
