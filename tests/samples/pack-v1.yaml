format: 1
description: A model-written sample of format 1. Every later release must open it.
rules:
  - text: Quote the order number in every reply.
    effect: advise
    source: model
    status: advisory
  - text: Never refund more than 100.
    effect: forbid
    action: refund
    when: "action.args.amount > 100"
    source: user
    status: enforced
  - text: Look the order up first.
    effect: prefer
    action: lookup
    when: "!('lookup' in done)"
    priority: 5
    source: mined
    status: enforced
    environment: shop
    actor: lexical
