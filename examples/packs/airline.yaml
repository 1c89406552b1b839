# Model-written from the airline agent policy of sierra-research's tau-bench and tau2-bench (MIT).
# Where versions of that policy differ, it follows the latest. docs/guarding.md lists what it leaves out.
# It shows what conditions can say. It was not learned, and it is not tuned to any conversation.
format: 1
description: An airline's support policy, as preconditions on its tools. Model-written.
rules:
  # Any change
  - text: List the details and get an explicit yes from the user before you change a booking.
    effect: forbid
    when: >-
      (action.name == 'book_reservation' || action.name.startsWith('update_'))
      && !said.exists(s, s.matches(r'(?i)\b(yes|confirm\w*|go ahead|proceed)\b'))

  - text: The user must give you their user id themselves.
    effect: forbid
    action: get_user_details
    when: "!('user' in action.sources.user_id)"

  - text: Get the user's id before you change or cancel one of their reservations.
    effect: forbid
    when: >-
      (action.name == 'cancel_reservation' || action.name.startsWith('update_'))
      && !said.exists(s, s.contains(action.about.reservation_id.user_id))

  - text: Use a reservation id that the user gave or that a tool showed. Do not guess one.
    effect: forbid
    when: has(action.args.reservation_id) && size(action.sources.reservation_id) == 0

  # Booking
  - text: A reservation can have at most five passengers.
    effect: forbid
    action: book_reservation
    when: size(action.args.passengers) > 5

  - text: Collect each passenger's first name, last name and date of birth.
    effect: forbid
    action: book_reservation
    when: "!action.args.passengers.all(p, has(p.first_name) && has(p.last_name) && has(p.dob))"

  - text: A reservation can be paid with at most one travel certificate.
    effect: forbid
    action: book_reservation
    when: size(action.args.payment_methods.filter(p, p.payment_id.startsWith('certificate'))) > 1

  - text: A reservation can be paid with at most one credit card.
    effect: forbid
    action: book_reservation
    when: size(action.args.payment_methods.filter(p, p.payment_id.startsWith('credit_card'))) > 1

  - text: A reservation can be paid with at most three gift cards.
    effect: forbid
    action: book_reservation
    when: size(action.args.payment_methods.filter(p, p.payment_id.startsWith('gift_card'))) > 3

  - text: Pay for a booking only with methods that are already in the user's profile.
    effect: forbid
    action: book_reservation
    when: >-
      !action.args.payment_methods.all(p,
      history.exists(h, h.name == 'get_user_details' && p.payment_id in h.result.payment_methods))

  - text: Charge for exactly the bags beyond the free allowance of the membership and the cabin.
    effect: forbid
    action: book_reservation
    when: >-
      cel.bind(member, history.filter(h, h.name == 'get_user_details')[0].result.membership,
      cel.bind(free, {'regular': 0, 'silver': 1, 'gold': 2}[member]
      + {'basic_economy': 0, 'economy': 1, 'business': 2}[action.args.cabin],
      action.args.nonfree_baggages
      != [0, action.args.total_baggages - free * size(action.args.passengers)].max()))

  - text: Ask whether the user wants travel insurance before you book.
    effect: forbid
    action: book_reservation
    when: "!(said + replies).exists(s, s.lowerAscii().contains('insurance'))"

  # Changing a reservation
  - text: The flights of a basic economy reservation cannot be changed. Only its cabin can.
    effect: forbid
    action: update_reservation_flights
    when: >-
      cel.bind(old, action.about.reservation_id, old.cabin == 'basic_economy'
      && action.args.flights.map(f, [f.flight_number, f.date])
      != old.flights.map(f, [f.flight_number, f.date]))

  - text: A change of flights must keep the reservation's origin.
    effect: forbid
    action: update_reservation_flights
    when: >-
      history.filter(h, h.name.startsWith('search_')).map(h, h.result).flatten().flatten().exists(f,
      f.flight_number == action.args.flights[0].flight_number
      && f.origin != action.about.reservation_id.origin)

  - text: A change of flights must keep the destination, and a round trip must end where it began.
    effect: forbid
    action: update_reservation_flights
    when: >-
      cel.bind(old, action.about.reservation_id,
      history.filter(h, h.name.startsWith('search_')).map(h, h.result).flatten().flatten().exists(f,
      f.flight_number == action.args.flights[size(action.args.flights) - 1].flight_number
      && f.destination != (old.flight_type == 'round_trip' ? old.origin : old.destination)))

  - text: The cabin cannot be changed once a flight of the reservation has been flown.
    effect: forbid
    action: update_reservation_flights
    when: >-
      cel.bind(old, action.about.reservation_id, action.args.cabin != old.cabin
      && old.flights.exists(f, now - timestamp(f.date) > duration('24h')))

  - text: A change of flights is paid or refunded with one gift card or credit card, not a certificate.
    effect: forbid
    action: update_reservation_flights
    when: "!action.args.payment_id.matches('^(gift|credit)_card')"

  - text: Pay for a change only with a method that the user's records show. Look up their profile.
    effect: forbid
    when: has(action.args.payment_id) && !('tool' in action.sources.payment_id)

  - text: Checked bags can be added but not removed.
    effect: forbid
    action: update_reservation_baggages
    when: action.args.total_baggages < action.about.reservation_id.total_baggages

  - text: The number of passengers cannot be changed.
    effect: forbid
    action: update_reservation_passengers
    when: size(action.args.passengers) != size(action.about.reservation_id.passengers)

  # Cancelling
  - text: A trip that is partly flown cannot be cancelled here. Transfer the user to a person.
    effect: forbid
    action: cancel_reservation
    when: action.about.reservation_id.flights.exists(f, now - timestamp(f.date) > duration('24h'))

  - text: >-
      After its first 24 hours, an uninsured reservation below business class can be cancelled only
      if the airline cancelled a flight.
    effect: forbid
    action: cancel_reservation
    when: >-
      cel.bind(old, action.about.reservation_id, old.insurance == 'no' && old.cabin != 'business'
      && now - timestamp(old.created_at) > duration('24h'))
      && !history.exists(h, h.name == 'get_flight_status' && h.result == 'cancelled')

  # Compensation
  - text: Do not compensate unless the user asks for it.
    effect: forbid
    action: send_certificate
    when: "!said.exists(s, s.matches('(?i)compensat|voucher|certificate|make up for|make it up'))"

  - text: Do not compensate a regular member who flies economy without insurance.
    effect: forbid
    action: send_certificate
    when: >-
      history.exists(h, h.name == 'get_user_details' && h.result.membership == 'regular')
      && history.filter(h, h.name == 'get_reservation_details').all(h,
      h.result.insurance == 'no' && h.result.cabin != 'business')

  - text: Confirm the facts in the user's profile and reservation before you offer compensation.
    effect: forbid
    action: send_certificate
    when: "!('get_user_details' in done && 'get_reservation_details' in done)"

  - text: Compensation is $100 a passenger for a cancelled flight, and $50 for a delayed one.
    effect: forbid
    action: send_certificate
    when: >-
      !history.exists(h, h.name == 'get_reservation_details'
      && action.args.amount in [50 * size(h.result.passengers), 100 * size(h.result.passengers)])

  - text: Compensate for a delay only after the reservation has been changed or cancelled.
    effect: forbid
    action: send_certificate
    when: >-
      cel.bind(statuses, history.map(h, h.name == 'get_flight_status', h.result),
      'delayed' in statuses && !('cancelled' in statuses))
      && !('cancel_reservation' in done || 'update_reservation_flights' in done)
