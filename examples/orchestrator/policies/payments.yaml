rules:
  - {id: pay-suppliers, decision: allow, agents: [orchestrator], tools: [list_invoices, pay_invoice, gate_checkpoint]}
