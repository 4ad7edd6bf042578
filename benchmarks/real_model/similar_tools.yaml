# Pairs of similar tools, each with requests that it should get. Written and labelled by a model, before any run.
- - name: cancel_order
    description: Cancel an order that has not shipped.
    when_not_to_use: The order has already been delivered. Use return_order.
    requests: ["Order 41 arrived today and I don't want it.", "I opened order 52 and changed my mind. Undo it.", "Cancel order 63. It came yesterday but is too small.", "I got order 74 last week and want my money back."]
  - name: return_order
    description: Start a return for a delivered order.
    when_not_to_use: The order has not shipped yet. Use cancel_order.
    requests: ["I placed order 15 a minute ago by mistake.", "Order 26 hasn't left the warehouse and I don't want it.", "Return my money for order 37 before it ships.", "Stop order 48, it is still being packed."]
- - name: query_sales
    description: Get recorded sales for a period.
    when_not_to_use: The period is in the future. Use forecast_sales.
    requests: ["How much did we sell last month?", "What was yesterday's revenue?", "Did last quarter's sales turn out well?", "Show sales for the year that just ended."]
  - name: forecast_sales
    description: Estimate sales for a period.
    when_not_to_use: The period is in the past. Use query_sales.
    requests: ["How much will we sell next month?", "Get the sales for next quarter.", "What does revenue look like for the coming week?", "Show sales for next year."]
- - name: archive_file
    description: Move a file to the archive.
    when_not_to_use: The file must be gone for good. Use delete_file.
    requests: ["Remove a.txt from my folder, but I may need it later.", "Put old.pdf away for now.", "Get rid of notes.md in a way that I can undo.", "Clear out plan.doc but keep it somewhere."]
  - name: delete_file
    description: Delete a file permanently.
    when_not_to_use: The user may want the file again. Use archive_file.
    requests: ["Erase keys.txt for good.", "No copy of scan.png may be kept. Remove it.", "Wipe dump.sql so that nobody can restore it.", "Get rid of temp.log forever."]
- - name: send_message
    description: Send a chat message to a colleague.
    when_not_to_use: The person is outside the company. Use send_email.
    requests: ["Tell my teammate Ana that I am late.", "Let Bo in our finance team know that the report is ready.", "Write to my manager Chen that I am ill.", "Ask our intern Dee to call me."]
  - name: send_email
    description: Send an email to an outside contact.
    when_not_to_use: The person is a colleague. Use send_message.
    requests: ["Tell our customer Eli that the parcel is late.", "Let our supplier Fay know that we have paid.", "Message our client Gus that the demo is on Monday.", "Ask the journalist Hana to call me."]
- - name: search_docs
    description: Search the product manual.
    when_not_to_use: The question is about problems that customers reported. Use search_tickets.
    requests: ["How do I set up single sign-on?", "What does the timeout setting do?", "Find the steps for exporting data.", "Which file formats are supported?"]
  - name: search_tickets
    description: Search support tickets.
    when_not_to_use: The question is about how the product works. Use search_docs.
    requests: ["Has anyone complained about single sign-on?", "Did a customer report timeouts?", "Find earlier cases of failed exports.", "Who else has hit the upload crash?"]
- - name: restart_service
    description: Restart a service on its current version.
    when_not_to_use: A new release caused the problem. Use rollback_service.
    requests: ["The api service is hung. Bounce it.", "Turn billing off and on again.", "Search is stuck, and nothing was released. Bring it back.", "Reboot the mailer."]
  - name: rollback_service
    description: Put a service on its previous version.
    when_not_to_use: The service is only stuck, with no new release. Use restart_service.
    requests: ["Today's release broke the api service. Fix it.", "Billing has failed since the deploy. Undo that.", "Search was fine before the upgrade. Bring it back.", "The new mailer build is bad. Deal with it."]
