format: 3
name: shop
description: A model-written sample of format 3. Every later release must open it.
rules:
  - text: Verify the customer before you move money.
    effect: forbid
    action: [refund, cancel]
    when: "!('verify' in done)"
    passage: Agents verify each customer before a refund or a cancellation.
    blocks:
      - {tool: cancel, args: {order: "007"}}
  - text: Do not say that it is refunded unless it is.
    effect: forbid
    action: (reply)
    when: "action.args.text.contains('refunded') && !('refund' in done)"
    blocks:
      - args: {text: It is refunded.}
    allows:
      - args: {text: It is refunded.}
        history:
          - {name: refund, args: {order: "007"}, result: ok}
