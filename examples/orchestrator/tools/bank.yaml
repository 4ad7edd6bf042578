- name: list_invoices
  description: A supplier's invoices, each with its amount and whether it has been paid.
  when_not_to_use: To pay one, use pay_invoice.
  upstream: bank
  http: {method: GET, path: "/suppliers/{supplier}/invoices"}
  input_schema:
    type: object
    properties:
      supplier: {type: string}
    required: [supplier]
    additionalProperties: false

- name: pay_invoice
  description: Pay one invoice. The bank pays each time that it is asked.
  when_not_to_use: You are not sure whether an earlier payment went through. Look with list_invoices.
  upstream: bank
  http: {method: POST, path: /payments}
  effect: irreversible
  input_schema:
    type: object
    properties:
      invoice: {type: string}
      amount: {type: integer, minimum: 1}
    required: [invoice, amount]
    additionalProperties: false
