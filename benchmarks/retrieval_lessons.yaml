# Model-written and model-labelled. Test data for benchmarks/retrieval.py; the agent never sees it.
# `applies` labels the states in which a lesson applies. Each lesson has two wordings for tuning,
# and one for the reported test, written by a model that had seen no result.
lessons:
  - applies: "observation.contains('is closed') && state.holding == ''"
    tune: When a container is closed, open it before deciding that the item is not there.
    tune2: A closed drawer or cabinet hides its contents, so open it and look inside.
    test: Never conclude that an item is missing from a closed container until you have opened it and looked inside.
  - applies: "observation == 'Nothing happens.'"
    tune: If nothing happens, the command was invalid; do not repeat it.
    tune2: After the reply "Nothing happens", try a different action instead of the same one.
    test: A "Nothing happens" response means the action was not valid, so try something different instead of issuing it again.
  - applies: "observation.contains('see nothing') && state.holding == ''"
    tune: When a place is empty, move on to one that you have not visited.
    tune2: If you see nothing at a location, do not come back to it later.
    test: After finding nothing at a location, continue the search somewhere you have not been yet.
  - applies: "'heat' in words && state.holding in words && size(state.treated) == 0"
    tune: To heat an object, carry it to the microwave and heat it with the microwave.
    tune2: Heating only works at the microwave, while you hold the item.
    test: Heating is done with the microwave, so bring the object there first and then use the heat command on it.
  - applies: "'hot' in words && state.holding in words && size(state.treated) == 0"
    tune: If the task asks for a hot item, heat it before you deliver it.
    tune2: An object only counts as hot after you have used the heat command on it.
    test: Make sure an item has been heated before dropping it off whenever the goal describes it as hot.
  - applies: "'cool' in words && state.holding in words && size(state.treated) == 0"
    tune: To cool an object, hold it at the fridge and use the cool command.
    tune2: Cooling is done with the fridge; leaving the item inside does not cool it.
    test: If something needs to be chilled, go to the fridge with it in hand and issue the cool command.
  - applies: "'clean' in words && state.holding in words && size(state.treated) == 0"
    tune: Clean the object at the sinkbasin before putting it in its destination.
    tune2: When the task wants something clean, carry it to the sink and wash it first.
    test: Do not place the object at its target until you have washed it at the sinkbasin.
  - applies: "'desklamp' in words && state.holding in words"
    tune: To examine something under a lamp, hold it and then use the desklamp.
    tune2: For look-at tasks, pick the object up first, then find the lamp and turn it on.
    test: For tasks that involve looking at an item under a lamp, pick the item up first and use the desklamp while still carrying it.
  - applies: "'two' in words && last == 'put' && observation != 'Nothing happens.'"
    tune: When the task needs two objects, go back for the second after placing the first.
    tune2: Deliver two items one at a time, and leave the first where you put it.
    test: Delivering one object is only half of a two-object task, so return for the other once the first is in place.
  - applies: "last == 'take' && state.holding != '' && !(state.holding in words)"
    tune: Pick up only what the task names; put anything else back.
    tune2: If you have taken the wrong object, put it down, since you can carry only one.
    test: Avoid taking objects the goal does not mention, and return any that you have grabbed by mistake.
  - applies: "last in ['heat', 'cool', 'clean'] && size(state.treated) > 0 && last in words"
    tune: Once the item is cleaned, heated or cooled, take it straight to the target.
    tune2: After you heat, cool or clean the object, do not do it again; go and place it.
    test: Head directly to the destination with the item as soon as you have finished cleaning, heating or cooling it.
  - applies: "last == 'examine' && observation != 'Nothing happens.'"
    tune: Examining things gives no new information, so do not waste steps on it.
    tune2: Do not examine a place that you have just seen; act or move on.
    test: Skip the examine action, since it uses up a turn without telling you anything you did not already know.
  - applies: "last == 'close' && observation != 'Nothing happens.'"
    tune: There is no need to close what you opened.
    tune2: Closing doors and drawers wastes a step and never helps the task.
    test: You can simply leave containers open after opening them, because shutting them again is unnecessary.
  - applies: "last == 'inventory'"
    tune: Checking the inventory is rarely needed; remember what you carry.
    tune2: Keep track of what you are holding instead of asking for the inventory.
    test: Keep track of what you are holding yourself, and you will seldom have to use the inventory command.
  - applies: "last in ['go', 'open'] && state.holding == '' && 'take' in offered && words.exists(w, size(w) > 3 && w != state.at && observation.contains(' a ' + w + ' '))"
    tune: When you see the object that the task names, take it at once.
    tune2: Do not walk away from the item you need; pick it up as soon as it is in sight.
    test: Grab the required object the moment you spot it rather than leaving it for later.
  - applies: "last == 'go' && state.holding in words && state.at in words && observation.contains('is closed')"
    tune: Open the destination before putting the object in it.
    tune2: You cannot put anything into a closed receptacle; open it first.
    test: If the target receptacle is shut, it has to be opened first so that you can place the item inside.
  # About one kind of thing, so that a query cannot do well by dropping every name.
  - applies: "last == 'go' && state.at == 'garbagecan' && observation != 'Nothing happens.'"
    tune: Things in the garbagecan are still usable for the task.
    tune2: The garbagecan has no lid, so you can reach straight in.
    test: Do not rule out an object just because it is in the garbagecan, as it still counts toward the goal.
  - applies: "last == 'go' && state.at == 'stoveburner' && observation != 'Nothing happens.'"
    tune: A stoveburner cannot be switched on in this house.
    tune2: Each stoveburner holds one thing at most, so do not linger there.
    test: Do not try to turn on a stoveburner, because this household does not allow that action.
  - applies: "last == 'go' && state.at == 'shelf' && observation != 'Nothing happens.'"
    tune: Everything on a shelf is visible as soon as you arrive.
    tune2: A shelf shows all that it holds; there is no need to search it twice.
    test: Simply going to a shelf is enough to reveal all of the items it holds.

# Lessons for a household agent. They share the games' words, and some compete for the same states.
household:
  - Mugs are usually on the countertop or at the coffeemachine.
  - Look for eggs in the fridge first, then on the countertop.
  - Knives, forks and spoons tend to be in drawers or on the diningtable.
  - Soapbars are found near the sinkbasin, the bathtub or the toilet.
  - Pans and pots usually stand on a stoveburner.
  - Books are most often on the bed or the desk.
  - A remotecontrol is likely on the sofa or the coffeetable.
  - Credit cards and keychains are often left on a sidetable or dresser.
  - Toiletpaper is on its hanger, on the toilet or in a cabinet.
  - Spraybottles are kept in bathroom cabinets.
  - Pillows lie on beds, sofas and armchairs.
  - Apples and tomatoes may be in the garbagecan.
  - A laptop is too big to be in a drawer.
  - Pens and pencils are nearly always on a desk or shelf.
  - Plates and bowls are stored in the upper cabinets.
  - Bread and lettuce are usually out on the countertop.
  - An alarmclock stands on the desk or beside the bed.
  - Look for a cellphone on the bed before searching drawers.
  - Statues and vases decorate shelves and tables.
  - The saltshaker and peppershaker are often side by side.
  - A cup is not a mug; the names must match exactly.
  - A butterknife does not count as a knife.
  - A pen and a pencil are different objects.
  - Do not confuse the soapbottle with the soapbar.
  - A handtowel is not a towel or a cloth.
  - A pot cannot stand in for a pan or a kettle.
  - The sidetable, the coffeetable and the diningtable are three different places.
  - The bathtubbasin is not the sinkbasin.
  - Always include the number after the name of an object.
  - Write commands in lower case, without punctuation.
  - Give one command per turn.
  - Never invent a receptacle that the room description did not list.
  - Read the whole task before the first move.
  - Make a short plan and follow it in order.
  - Search large open surfaces before small containers.
  - Visit cabinets in numerical order so that none is skipped.
  - With few steps left, stop exploring unlikely places.
  - You need not go to a shelf that shares its spot with the current one.
  - Any instance of the named receptacle will do as the destination.
  - The toaster holds nothing but bread slices.
  - The coffeemachine accepts only mugs.
  - Slicing needs a knife in hand.
  - Do not slice food unless the task says sliced.
  - The safe needs no key or code.
  - The towelholder never has small objects.
  - The laundryhamper holds only cloth.
  - A box can contain a watch or a keychain.
  - Never leave a stoveburner on when you exit the kitchen.
  - Keep metal cutlery out of the microwave.
  - Do not put electronics in the sinkbasin.
  - Carry a full kettle with care.
  - Store raw meat on the lowest shelf of the fridge.
  - Throw spoiled food in the garbagecan.
  - Wipe up spills before someone slips.
  - Do not stack glassbottles on top of plates.
  - Keep candles away from curtains and towels.
  - Blow out a candle before moving it.
  - Water the houseplant with the wateringcan, not a cup.
  - Fold towels before hanging them on the holder.
  - Sort dark and light laundry before washing.
  - Empty the lint filter after drying clothes.
  - Do not mix bleach with other cleaners.
  - Unplug the toaster before removing crumbs.
  - Load plates in the bottom rack of the dishwasher.
  - Wooden spoons should not soak overnight.
  - Use a coaster when you set a drink on the coffeetable.
  - Make the bed before arranging the pillows.
  - Vacuum the carpet after dusting the shelves.
  - Lift the armchair rather than dragging it.
  - Ask before throwing away a newspaper.
  - Leave the owner's laptop switched on.
  - Put valuables such as a watch in the safe at night.
  - Keep medicine out of reach of children.
  - Point knives downwards when walking.
  - Do not block the doorway with boxes.
  - Switch off the lightswitch when you leave the room.
  - Draw the blinds when the sun shines on the television.
  - Replace the toiletpaper when the roll runs out.
  - Use the plunger only for a blocked toilet.
  - Rinse the dishsponge and let it dry.
  - Turn the faucet off after filling a pot.
  - Check the date on the milk before serving it.
  - Thaw frozen food overnight, not on the countertop.
  - Crack eggs into a bowl, not straight into the pan.
  - Boil potatoes in salted water.
  - Serve wine from the winebottle into a glass.
  - Set the table with the fork on the left.
  - A ladle is for soup and a spatula is for frying.
  - Keep CDs in their cases.
  - Return books to the shelf with the spine outwards.
  - Charge the cellphone when its battery is low.
  - The basketball and baseballbat belong in the corner, not on the bed.
  - A teddybear goes on the bed or the armchair.
  - Do not stand on a chair to reach a high cabinet.
  - Hold fragile vases with both hands.
  - Report anything that you break.
  - Avoid the pet's bowl when crossing the kitchen.
  - Do not enter the bathroom while it is occupied.
  - Move quietly when someone is asleep.
  - Lock the front door after taking out the rubbish.
  - Recycle bottles and paper separately.
  - Return to the charging dock when the chores are finished.
  - Do not declare success until the game confirms it.
  - Thinking aloud does not change the room.
  - Location numbers such as loc 12 are not valid destinations.
  - You cannot walk to an object, only to furniture.
  - The room's layout differs between tasks, so do not reuse old locations.
  - Do not ask the user for help in the middle of a chore.
  - The ottoman can hold small things like a tissuebox.
  - The cart in the bathroom often has candles and soap.
  - The tvstand is worth checking for a newspaper.
  - The floorlamp cannot be carried.
  - Windows and mirrors cannot hold objects.
  - Kitchens have many cabinets; leave them until last.
  - Bedrooms are small, so a full search is affordable.
  - In a living room, start with the sofa.
  - In a bathroom, start with the countertop.
  - Remember where you saw useful tools for later.
  - If the task is ambiguous, choose the most literal reading.
  - Do not rearrange furniture without permission.

other:
  - Verify the customer's identity before sharing account details.
  - Never refund more than the order's total.
  - Quote the ticket number in every reply.
  - Escalate to a person when the customer asks twice.
  - Do not promise a delivery date that the carrier has not confirmed.
  - Check the stock before offering a replacement.
  - Close a ticket only after the customer agrees.
  - Apologise once, then give the solution.
  - Cancel a subscription at the end of its billing period.
  - Confirm the address before shipping.
  - Run the tests before committing.
  - Never force-push to the main branch.
  - Read a file before editing it.
  - Close file handles after use.
  - Clean the build folder when the linker fails.
  - Pin dependency versions in production.
  - Do not print secrets to the log.
  - Prefer small pull requests.
  - Reproduce a bug before fixing it.
  - If a command is not found, check the PATH.
  - Back up a table before altering it.
  - Add a WHERE clause to every DELETE.
  - Use an index for frequent lookups.
  - Wrap related updates in one transaction.
  - An empty result may mean that the filter is wrong.
  - Store timestamps in UTC.
  - Use parameters instead of building SQL from strings.
  - Count the rows before exporting them.
  - Retry with back-off after a rate limit.
  - Do not retry a payment without an idempotency key.
  - Compare at least two products before buying.
  - Choose the size and colour before adding to the cart.
  - Keep search queries short.
  - Dismiss the cookie banner before clicking links.
  - Scroll down if the button is not visible.
  - Go back to the results when a page is irrelevant.
  - Wait for the page to load before typing.
  - Check that the price is under the budget.
  - Do not submit a form twice.
  - Log out when finished on a shared computer.
  - Check the passport's expiry before booking a flight.
  - Leave two hours for an international connection.
  - Basic economy tickets cannot be changed.
  - State the time zone in each invitation.
  - Look for calendar conflicts before accepting a meeting.
  - Confirm the hotel's cancellation policy.
  - Ask before sending mail to more than ten people.
  - Attach the file before sending the message.
  - Do not open attachments from unknown senders.
  - Summarise long threads before replying.
  - Cite a source for each figure.
  - Search for each entity separately in a multi-hop question.
  - Say so when the evidence is not enough.
  - Prefer primary sources to summaries.
  - Convert units before adding quantities.
  - Check an answer by substituting it back.
  - Round only at the last step.
  - Keep the test set apart from the training data.
  - Plot the data before fitting a model.
  - Label both axes of a chart.
  - Drain a node before rebooting it.
  - Roll back when the error rate rises after a deploy.
  - Warm the cache before moving traffic.
  - Rotate keys every quarter.
  - Free disk space before an upgrade.
  - Page the on-call engineer for an outage.
  - Reconcile the ledger at the end of the month.
  - Two people must approve a large transfer.
  - Keep receipts for every expense.
  - Match each invoice to a purchase order.
  - Craft a pickaxe before mining stone.
  - Carry a torch into caves.
  - Save the game before a boss fight.
  - Develop knights before the queen.
  - Wear goggles when heating chemicals.
  - Calibrate the scale before weighing a sample.
  - Label every test tube.
  - Scan a parcel before loading it.
  - Put heavy pallets on the lowest rack.
  - Check the tyres before a long drive.
