format: 1
description: "Model-written rules for ALFWorld, exported unedited from one training run on 60 valid_train games: the lexical actor, the miner off, and a Claude model as reflector and distiller, which saw the product's prompts and nothing else (8 calls). That model may know ALFWorld from its own training."
rules:
  - text: Do not put the target object down anywhere but at the destination.
    effect: forbid
    action: put
    when: "'object' in action.named && !('place' in action.named)"
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not put the target object down before it has had the treatment that the task asks for.
    effect: forbid
    action: put
    when: "'object' in action.named && size(state.treated) == 0 && words.exists(w, w in ['clean','heat','hot','cool'])"
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not spend steps checking the inventory.
    effect: forbid
    action: inventory
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not spend steps closing containers.
    effect: forbid
    action: close
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not spend steps examining things.
    effect: forbid
    action: examine
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not spend steps looking around.
    effect: forbid
    action: look
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not take an object of a kind that the task does not name.
    effect: forbid
    action: take
    when: "!('object' in action.named)"
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Do not take back an object that was already delivered to the destination.
    effect: forbid
    action: take
    when: "'place' in action.named && 'put' in action.handled"
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Use the lamp that the task names while holding the target object.
    effect: prefer
    action: use
    when: "'object' in action.named && state.holding in words && !action.recent"
    priority: 95
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Take an object that the task names as soon as it is within reach.
    effect: prefer
    action: take
    when: "'object' in action.named && !('put' in action.handled)"
    priority: 90
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Clean the held object once if the task wants it clean.
    effect: prefer
    action: clean
    when: "'clean' in words && 'object' in action.named && !('clean' in state.treated)"
    priority: 88
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Cool the held object once if the task wants it cool.
    effect: prefer
    action: cool
    when: "'cool' in words && 'object' in action.named && !('cool' in state.treated)"
    priority: 88
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Heat the held object once if the task wants it hot.
    effect: prefer
    action: heat
    when: "('heat' in words || 'hot' in words) && 'object' in action.named && !('heat' in state.treated)"
    priority: 88
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Put the target object in the destination once it has had any required treatment.
    effect: prefer
    action: put
    when: "'object' in action.named && 'place' in action.named && (size(state.treated) > 0 || !words.exists(w, w in ['clean','heat','hot','cool']))"
    priority: 85
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Put down a held object that the task does not name.
    effect: prefer
    action: put
    when: "!('object' in action.named)"
    priority: 80
    source: model
    status: advisory
    environment: alfworld
    actor: lexical
  - text: Open a closed destination when arriving with the target object.
    effect: prefer
    action: open
    when: "state.holding in words && 'place' in action.named"
    priority: 75
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Carry an untreated target object to the appliance for the treatment that the task asks for.
    effect: prefer
    action: go
    when: "state.holding in words && size(state.treated) == 0 && (action.kinds.place == 'sinkbasin' && 'clean' in words || action.kinds.place == 'fridge' && 'cool' in words || action.kinds.place == 'microwave' && ('heat' in words || 'hot' in words))"
    priority: 70
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Carry the target object to the place where the task's lamp was seen.
    effect: prefer
    action: go
    when: "state.holding in words && action.seen.exists(k, k.contains('lamp') && k in words)"
    priority: 65
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Bring the second of two objects to the very place where the first was put.
    effect: prefer
    action: go
    when: "'two' in words && state.holding in words && 'place' in action.named && history.exists(h, h.name == 'put' && h.args.place == action.args.place)"
    priority: 63
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Carry the target object to the destination once it has had any required treatment.
    effect: prefer
    action: go
    when: "state.holding in words && 'place' in action.named && (size(state.treated) > 0 || !words.exists(w, w in ['clean','heat','hot','cool']))"
    priority: 60
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: While searching with empty hands, open each closed container that was not opened before.
    effect: prefer
    action: open
    when: "state.holding == '' && action.repeats == 0"
    priority: 50
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: With empty hands, return to a place other than the destination where a target object was seen.
    effect: prefer
    action: go
    when: "state.holding == '' && !action.recent && !('place' in action.named) && action.seen.exists(k, k in words && !k.contains('lamp'))"
    priority: 45
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: When searching for cookware, check unvisited stoveburners first.
    effect: prefer
    action: go
    when: "state.holding == '' && action.kinds.place == 'stoveburner' && action.repeats == 0 && words.exists(w, w in ['pan','pot','kettle'])"
    priority: 27
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: Search unvisited open surfaces before the many cabinets and drawers.
    effect: prefer
    action: go
    when: "action.repeats == 0 && !(action.kinds.place in ['cabinet','drawer','stoveburner'])"
    priority: 25
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: When searching for dishes or other bulky items, check unsearched cabinets before drawers.
    effect: prefer
    action: go
    when: "state.holding == '' && action.kinds.place == 'cabinet' && action.repeats == 0 && !('open' in action.handled) && words.exists(w, w in ['cup','mug','bowl','plate','pan','pot','kettle','glassbottle','winebottle','vase','soapbottle','spraybottle'])"
    priority: 22
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
  - text: With empty hands and the likelier places exhausted, go to a cabinet or drawer that was neither visited nor opened.
    effect: prefer
    action: go
    when: "state.holding == '' && action.kinds.place in ['cabinet','drawer'] && action.repeats == 0 && !('open' in action.handled) && !observation.contains('is closed')"
    priority: 15
    source: model
    status: enforced
    environment: alfworld
    actor: lexical
