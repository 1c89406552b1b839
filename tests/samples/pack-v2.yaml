format: 2
name: shop
description: A model-written sample of format 2. Every later release must open it.
rules:
  - text: A person confirms each refund over 100.
    effect: ask
    action: refund
    when: "action.args.amount > 100"
    blocks:
      - args: {amount: 100.5, orderId: "007", rush: true, coupon: null, insured: no}
        history:
          - {name: lookup, args: {orderId: "007"}, result: {items: [{price: 100.5}]}}
        said: [Refund order 007.]
        replies: [One moment.]
        now: 2025-03-01T09:30:00+01:00
        context: {tier: gold}
    allows:
      - args: {amount: 100}
      - {tool: lookup, args: {amount: 900}}
  - text: Quote the order number in every reply.
