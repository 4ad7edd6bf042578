- name: query_sales
  description: Sales totals for one day and region, in dollars.
  when_to_use: You need current figures for a single day.
  when_not_to_use: For a range of days, use sales_report.
  upstream: sales
  http: {method: GET, path: "/sales/{region}"}
  effect: read
  input_schema: &day_and_region
    type: object
    properties:
      date: {type: string, format: date}
      region: {enum: [east, west, south, north]}
    required: [date, region]
    additionalProperties: false
  output_schema:
    type: object
    properties:
      orders: {type: integer}
      total: {type: integer}
    required: [orders, total]
  examples: [{date: 2024-09-01, region: east}]
  alternatives: [{tool: sales_cache, when: Figures without the latest refunds are good enough.}]

- name: sales_cache
  description: A stored copy of the totals for one day and region, in dollars.
  when_to_use: query_sales is down, and figures without the latest refunds are good enough.
  when_not_to_use: The figures must be current. Use query_sales.
  upstream: sales
  http: {method: GET, path: "/cache/{region}"}
  effect: read
  input_schema: *day_and_region
  examples: [{date: 2024-09-01, region: east}]

- name: sales_report
  description: Sales totals for each region over a range of days, in dollars.
  when_to_use: You need to compare regions, or to cover more than one day.
  when_not_to_use: For one day in one region, use query_sales.
  upstream: sales
  http: {method: GET, path: /report}
  effect: read
  input_schema:
    type: object
    properties:
      start: {type: string, format: date, description: The first day.}
      end: {type: string, format: date, description: "The last day, which is included."}
    required: [start, end]
    additionalProperties: false
  examples: [{start: 2024-09-01, end: 2024-09-07}]
