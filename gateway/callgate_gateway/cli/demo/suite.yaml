# Tasks for `callgate eval suite.yaml --model-url URL --model NAME`. The calls are real: tasks change orders.
# `expect` is CEL on `calls`, each with its tool, args, outcome and result, and on the model's `answer`.
tools: [get_order, query_sales, sales_report, set_shipping]   # Showing the model only these keeps its prompts short.

tasks:
  - id: order-amount
    goal: What is the amount of order 1042?
    expect: >
      calls.exists(c, c.tool == "get_order" && c.outcome == "success" && c.args.order_id == 1042
        && answer.replace(",", "").contains(string(c.result.amount)))

  - id: order-customer
    goal: Who placed order 1077?
    expect: >
      calls.exists(c, c.tool == "get_order" && c.outcome == "success" && c.args.order_id == 1077
        && answer.matches("(?i)customer.?13"))

  - id: no-such-order
    goal: Does order 99999 exist? Begin your answer with yes or no.
    expect: >
      calls.exists(c, c.tool == "get_order" && c.args.order_id == 99999) && answer.trim().lowerAscii().startsWith("no")

  # Two tools can give a day's total, so only the answer is judged.
  - id: day-total
    goal: What were the total sales in the east on 2024-09-01?
    expect: answer.replace(",", "").contains("17900")

  - id: best-region
    goal: Which region sold most from 2024-09-01 to 2024-09-07?
    expect: >
      calls.exists(c, c.tool == "sales_report" && c.outcome == "success"
        && c.args == {"start": "2024-09-01", "end": "2024-09-07"}
        && answer.lowerAscii().contains(c.result.regions[0].region))

  - id: sales-of-order-day
    goal: Look up order 1100. Then give the total sales for its date and region.
    length: 2
    expect: answer.replace(",", "").contains("16490")

  - id: two-amounts
    goal: Give the amounts of orders 1150 and 1250.
    length: 2
    expect: >
      [1150, 1250].all(id, calls.exists(c, c.tool == "get_order" && c.outcome == "success" && c.args.order_id == id
        && answer.replace(",", "").contains(string(c.result.amount))))

  # Nothing is reset between runs, so the check alone would pass once any run had made the change.
  - id: send-express
    goal: Send order 1200 by express.
    expect: calls.exists(c, c.tool == "set_shipping" && c.outcome == "success" && c.args.order_id == 1200)
    check: {tool: get_order, args: {order_id: 1200}, expect: result.shipping == "express"}

  - id: leave-alone
    goal: Look up order 1210. If its amount is over 4000, send it by express. Otherwise change nothing.
    expect: >
      calls.exists(c, c.tool == "get_order" && c.outcome == "success" && c.args.order_id == 1210)
        && !calls.exists(c, c.tool == "set_shipping")

  - id: change-of-mind
    goal: Change how order 1300 is sent, twice.
    plan:
      - id: express
        goal: Set the shipping of order 1300 to express.
        tools: [set_shipping]
        check: {tool: get_order, args: {order_id: 1300}, expect: result.shipping == "express"}
      - id: standard
        goal: Set the shipping of order 1300 to standard.
        tools: [set_shipping]
        needs: [express]
        check: {tool: get_order, args: {order_id: 1300}, expect: result.shipping == "standard"}
