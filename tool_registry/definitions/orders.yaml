- name: get_order
  description: One order, with its amount, its shipping and how much has been refunded.
  when_to_use: You have an order's number, or need to know whether a refund went through.
  when_not_to_use: For totals, use query_sales.
  upstream: sales
  http: {method: GET, path: "/orders/{order_id}"}
  effect: read
  input_schema:
    type: object
    properties:
      order_id: &order_id {type: integer, minimum: 1, maximum: 999999999}
    required: [order_id]
    additionalProperties: false
  examples: [{order_id: 1042}]

- name: refund
  description: Pay part or all of an order back to its customer. This cannot be undone.
  when_to_use: The customer is owed money, and you have checked the order with get_order.
  when_not_to_use: You are not sure whether an earlier refund went through. Look with get_order.
  upstream: sales
  http: {method: POST, path: "/orders/{order_id}/refunds"}
  effect: irreversible
  input_schema:
    type: object
    properties:
      order_id: *order_id
      amount: {type: integer, minimum: 1, description: Whole dollars.}
    required: [order_id, amount]
    additionalProperties: false
  examples: [{order_id: 1042, amount: 25}]

- name: set_shipping
  description: Change how an order is sent.
  when_to_use: The customer wants an order sooner, or no longer does.
  when_not_to_use: To see how an order is sent, use get_order.
  upstream: sales
  http: {method: PUT, path: "/orders/{order_id}/shipping"}
  effect: idempotent
  input_schema:
    type: object
    properties:
      order_id: *order_id
      shipping: {enum: [standard, express]}
    required: [order_id, shipping]
    additionalProperties: false
  examples: [{order_id: 1042, shipping: express}]
  # The gateway reads the order first and reads it back afterwards. A rollback restores what it read first.
  before: {tool: get_order, args: {order_id: args.order_id}}
  verify: {tool: get_order, args: {order_id: args.order_id}, expect: result.shipping == args.shipping, within: 200ms}
  undo: {tool: set_shipping, args: {order_id: args.order_id, shipping: before.shipping}}

- name: export_customers
  description: Every customer, with what each has spent.
  when_to_use: A person has asked for the whole customer list.
  when_not_to_use: For the customer of one order, use get_order.
  upstream: sales
  http: {method: GET, path: /customers}
  effect: read
  labels: [personal_data]
  input_schema: {type: object, additionalProperties: false}
