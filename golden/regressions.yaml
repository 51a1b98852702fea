# Regression examples: one trap each. A miss is reported as a finding and never blocks a release.
# They are model-labelled: a language model wrote the texts, the expectations and the reasons. The addresses are
# illustrations and were not checked against a register.
#
# `expect` is partial. `street` is the whole street, unless `street_prefix` or `street_suffix` is given too.
# `status` records what @mailwoman/neural-weights-en-us@10.0.0 does: `pass` if it is right, `known_fail` if it misses
# an everyday form, and `improvement_target` if it misses a rare form or one that it was not built for.
format: 1
examples:
  - id: us-five-digit-number
    raw: "12345 Ranch Road, Austin, TX 78738"
    country: US
    expect: {house_number: "12345", postcode: "78738"}
    status: pass
    reason: The house number is itself a valid ZIP code (Schenectady), so the postcode lookup marks both.
  - id: us-number-without-zip
    raw: "10118 Harvest Lane, Eden Prairie, MN"
    country: US
    expect: {house_number: "10118"}
    absent: [postcode]
    status: pass
    reason: With no ZIP code in the text, a five-digit house number is the only thing that looks like one.
  - id: us-zip-plus-four
    raw: "77 Pleasant St, Concord, NH 03301-3948"
    country: US
    expect: {postcode: "03301-3948", region: "NH"}
    status: pass
    reason: ZIP+4 is not in the postcode file, and its hyphen invites a cut after five digits.
  - id: us-zip-leading-zero-lost
    raw: "18 School St, Montpelier, VT 5602"
    country: US
    expect: {postcode: "5602", locality: "Montpelier", house_number: "18"}
    status: pass
    reason: Spreadsheets drop the leading zero of New England ZIP codes.
  - id: us-state-glued-to-zip
    raw: "410 Alder St, Salem, OR97301"
    country: US
    expect: {region: "OR", postcode: "97301"}
    status: improvement_target
    reason: Form fields joined without a space put two components in one word.
  - id: us-court-in-connecticut
    raw: "9 Laurel Ct, Hartford, CT 06106"
    country: US
    expect: {street: "Laurel", street_suffix: "Ct", region: "CT"}
    status: pass
    reason: The same two letters are a street type and then a state.
  - id: us-northeast-in-nebraska
    raw: "220 Cedar St NE, Omaha, NE 68102"
    country: US
    expect: {street: "Cedar", street_suffix: "St NE", region: "NE"}
    status: known_fail
    reason: NE is first a trailing direction, which belongs to the suffix, and then a state.
  - id: us-saint-and-street
    raw: "45 St Charles St, St Louis, MO 63101"
    country: US
    expect: {street: "St Charles St", locality: "St Louis"}
    status: pass
    reason: St stands three times, for Saint twice and for Street once.
  - id: us-direction-is-the-name
    raw: "300 West Street, Rutland, VT 05701"
    country: US
    expect: {street: "West", street_suffix: "Street"}
    absent: [street_prefix]
    status: known_fail
    reason: If West is taken as a prefix, the street has no name left.
  - id: us-direction-starts-town
    raw: "12 Elm St West Hartford CT 06110"
    country: US
    expect: {street: "Elm St", locality: "West Hartford"}
    status: pass
    reason: Without commas, West could close the street or open the town.
  - id: us-dotted-affixes
    raw: "615 N. Grand Ave., Pueblo, CO 81003"
    country: US
    expect: {street_prefix: "N.", street: "Grand", street_suffix: "Ave."}
    status: known_fail
    reason: Full stops after abbreviations are common in typed mail and must not stop the street being split.
  - id: us-fractional-number
    raw: "418 1/2 Walnut St, Harrisburg, PA 17101"
    country: US
    expect: {house_number: "418 1/2", street: "Walnut St"}
    absent: [unit]
    status: pass
    reason: A half is part of the house number, though a slash marks a unit in other countries.
  - id: us-queens-hyphen
    raw: "37-18 Northern Blvd, Long Island City, NY 11101"
    country: US
    expect: {house_number: "37-18", locality: "Long Island City"}
    absent: [unit]
    status: pass
    reason: Queens house numbers hold a hyphen, and are neither a range nor a unit.
  - id: us-wisconsin-grid
    raw: "N64W23760 Main St, Sussex, WI 53089"
    country: US
    expect: {house_number: "N64W23760", street: "Main St"}
    status: pass
    reason: Grid numbers around Milwaukee mix letters and digits like a foreign postcode.
  - id: us-utah-grid
    raw: "455 E 400 S, Salt Lake City, UT 84111"
    country: US
    expect: {house_number: "455", street: "E 400 S", locality: "Salt Lake City"}
    status: pass
    reason: In Utah the street's name is a number between two directions, with no type.
  - id: us-numbered-route
    raw: "2250 Route 100, Waitsfield, VT 05673"
    country: US
    expect: {house_number: "2250", street: "Route 100"}
    absent: [unit]
    status: pass
    reason: The route's number belongs to the street and is not a second house number.
  - id: us-hash-unit
    raw: "88 Linden Ave #12, Dayton, OH 45403"
    country: US
    expect: {street: "Linden Ave", unit: "12"}
    status: known_fail
    reason: "A bare # is the commonest way to write a flat, and has no designator word to lean on."
  - id: us-unit-first
    raw: "Suite 210, 75 Market St, Portland, ME 04101"
    country: US
    expect: {unit: "Suite 210", house_number: "75"}
    absent: [venue]
    status: pass
    reason: A leading unit stands where a venue usually does.
  - id: us-floor-ordinal
    raw: "60 State St, 3rd Floor, Albany, NY 12207"
    country: US
    expect: {unit: "3rd Floor", street: "State St"}
    status: known_fail
    reason: The ordinal comes before its designator and looks like a numbered street.
  - id: us-box-spaced
    raw: "P. O. Box 417, Lander, WY 82520"
    country: US
    expect: {po_box: "P. O. Box 417"}
    absent: [street, house_number]
    status: pass
    reason: Spaced initials split the lead-in into several tokens.
  - id: us-box-elder-street
    raw: "14 Box Elder Rd, Boulder, CO 80301"
    country: US
    expect: {street: "Box Elder Rd"}
    absent: [po_box]
    status: pass
    reason: Box opens a tree's name here, so the word alone must not make a PO box.
  - id: us-street-and-box
    raw: "31 Depot St, PO Box 96, Chester, VT 05143"
    country: US
    expect: {house_number: "31", street: "Depot St", po_box: "PO Box 96"}
    status: pass
    reason: Rural businesses give both a street and a box, and neither may swallow the other.
  - id: us-rural-route
    raw: "RR 2 Box 152, Loami, IL 62661"
    country: US
    expect: {locality: "Loami", region: "IL", postcode: "62661"}
    absent: [house_number]
    status: pass
    reason: A rural route has two numbers, and neither is a house number.
  - id: us-military
    raw: "PSC 802 Box 74, APO, AE 09499"
    country: US
    expect: {locality: "APO", region: "AE", postcode: "09499"}
    absent: [street]
    status: pass
    reason: Forces mail has APO for a town and AE for a state.
  - id: us-intersection
    raw: "Hennepin Ave & W Lake St, Minneapolis, MN"
    country: US
    expect: {intersection_a: "Hennepin Ave", intersection_b: "W Lake St"}
    absent: [house_number]
    status: pass
    reason: Each side of a crossing stays whole, with its direction and type.
  - id: us-ampersand-in-venue
    raw: "Baker & Sons, 52 Mill St, Lowell, MA 01852"
    country: US
    expect: {venue: "Baker & Sons", street: "Mill St"}
    absent: [intersection_a, intersection_b]
    status: pass
    reason: An ampersand in a firm's name is not a crossing.
  - id: us-town-named-country
    raw: "27 Hanover St, Lebanon, NH 03766"
    country: US
    expect: {locality: "Lebanon"}
    absent: [country]
    status: pass
    reason: The town bears a country's name, which the country lexicon marks.
  - id: us-town-named-state
    raw: "650 Philadelphia St, Indiana, PA 15701"
    country: US
    expect: {street: "Philadelphia St", locality: "Indiana", region: "PA"}
    status: pass
    reason: The street is named after a city and the town after a state.
  - id: us-georgia-the-state
    raw: "140 Bull St, Savannah, Georgia"
    country: US
    expect: {region: "Georgia"}
    absent: [country]
    status: pass
    reason: Georgia in last place could be a country; the town settles it.
  - id: us-new-york-twice
    raw: "230 Park Ave, New York, New York 10169"
    country: US
    expect: {locality: "New York", region: "New York"}
    status: pass
    reason: Two neighbouring spans have the same text and different tags.
  - id: us-lower-case-no-commas
    raw: "742 oak hill dr lake oswego or 97034"
    country: US
    expect: {street: "oak hill dr", locality: "lake oswego", region: "or"}
    status: pass
    reason: Search boxes get neither capitals nor commas, and the state is an English word.
  - id: us-delivery-aside
    raw: "19 Birch Ln (rear entrance), Keene, NH 03431"
    country: US
    expect: {street: "Birch Ln", locality: "Keene"}
    absent: [venue]
    status: pass
    reason: A note for the driver must stay out of the street.
  - id: us-line-breaks
    raw: "905 Spruce St\nBoulder CO 80302"
    country: US
    expect: {street: "Spruce St", locality: "Boulder"}
    status: pass
    reason: Pasted labels have line breaks for commas, and the tokenizer reads them as spaces.
  - id: us-puerto-rico
    raw: "150 Calle Luna, San Juan, PR 00901"
    country: US
    expect: {house_number: "150", street: "Calle Luna", region: "PR"}
    status: pass
    reason: A Spanish street, with its type first, stands in a US layout.
  - id: fr-bis
    raw: "14 bis rue des Lilas, 44000 Nantes"
    country: FR
    expect: {house_number: "14 bis", street: "rue des Lilas"}
    status: pass
    reason: Bis is part of the house number, though it is a lower-case word before the street.
  - id: fr-date-in-street
    raw: "3 avenue du 8 Mai 1945, 69500 Bron"
    country: FR
    expect: {house_number: "3", street: "avenue du 8 Mai 1945", postcode: "69500"}
    status: pass
    reason: Streets named after dates hold numbers that pass for a house number and a postcode.
  - id: fr-cedex
    raw: "20 quai Perrache, 69286 Lyon Cedex 02"
    country: FR
    expect: {locality: "Lyon", cedex: "Cedex 02"}
    status: pass
    reason: The Cedex and its number follow the town without a comma.
  - id: fr-box
    raw: "BP 214, 74402 Chamonix"
    country: FR
    expect: {po_box: "BP 214"}
    absent: [house_number, street]
    status: pass
    reason: BP is the French box lead-in and only two letters long.
  - id: fr-elision-curly
    raw: "6 place de l’Église, 29100 Douarnenez"
    country: FR
    expect: {street: "place de l’Église"}
    status: pass
    reason: Phones type a curly apostrophe, which is another token than the straight one.
  - id: fr-town-named-rue
    raw: "5 rue du Moulin, 80120 Rue"
    country: FR
    expect: {street: "rue du Moulin", locality: "Rue"}
    status: pass
    reason: The commune of Rue is spelt like the commonest street type.
  - id: fr-long-commune
    raw: "2 rue du Radet, 51290 Saint-Remy-en-Bouzemont-Saint-Genest-et-Isson"
    country: FR
    expect: {street: "rue du Radet", locality: "Saint-Remy-en-Bouzemont-Saint-Genest-et-Isson"}
    status: pass
    reason: Each hyphen ends a word for the decoder, giving seven places to break the town.
  - id: fr-type-last
    raw: "9 Grande Rue, 39100 Dole"
    country: FR
    expect: {street: "Grande Rue", locality: "Dole"}
    status: pass
    reason: One of the commonest French street names has its type last.
  - id: fr-postal-capitals
    raw: "27 BD VICTOR HUGO 06000 NICE"
    country: FR
    expect: {house_number: "27", street: "BD VICTOR HUGO", locality: "NICE"}
    status: pass
    reason: La Poste asks for capitals without punctuation, which case normalisation then rewrites.
  - id: de-number-in-street
    raw: "Straße des 17. Juni 135, 10623 Berlin"
    country: DE
    expect: {street: "Straße des 17. Juni", house_number: "135"}
    status: pass
    reason: The first number belongs to the street's name, and only the second is the house.
  - id: de-glued-number
    raw: "Hauptstr.5, 69117 Heidelberg"
    country: DE
    expect: {street: "Hauptstr.", house_number: "5"}
    status: known_fail
    reason: The space after an abbreviation is often left out.
  - id: de-mannheim-square
    raw: "C4 9, 68159 Mannheim"
    country: DE
    expect: {street: "C4", house_number: "9"}
    status: improvement_target
    reason: Central Mannheim has lettered blocks and no street names.
  - id: de-number-range
    raw: "Kaiserstraße 12-14, 60311 Frankfurt am Main"
    country: DE
    expect: {house_number: "12-14", locality: "Frankfurt am Main"}
    status: pass
    reason: A range is one house number, and the town has a lower-case word inside it.
  - id: de-postfach
    raw: "Postfach 10 12 34, 50452 Köln"
    country: DE
    expect: {po_box: "Postfach 10 12 34"}
    absent: [street, house_number]
    status: improvement_target
    reason: German box numbers are written in pairs, and the line has the shape of a street with a number.
  - id: de-country-prefix
    raw: "Marktplatz 8, D-70173 Stuttgart"
    country: DE
    expect: {postcode: "D-70173", locality: "Stuttgart"}
    status: pass
    reason: Older letterheads put a country letter before the postcode.
  - id: de-town-with-bracket
    raw: "Lindenstraße 4, 15230 Frankfurt (Oder)"
    country: DE
    expect: {street: "Lindenstraße", house_number: "4", postcode: "15230"}
    absent: [region, country]
    status: pass
    reason: The bracket is part of the town's name and must not become a region.
  - id: gb-flat-and-number
    raw: "Flat 3, 41 Albion Road, Leeds LS6 1AB"
    country: GB
    expect: {unit: "Flat 3", house_number: "41"}
    absent: [venue]
    status: known_fail
    reason: Flat is the usual British designator and the decoder gives it no bonus.
  - id: gb-street-named-city
    raw: "112 London Road, Brighton BN1 4JG"
    country: GB
    expect: {street: "London Road", locality: "Brighton"}
    status: pass
    reason: A far larger city than the real one stands in the street's name.
  - id: gb-postcode-lower-unspaced
    raw: "8 Mill Lane, Cambridge cb21rx"
    country: GB
    expect: {postcode: "cb21rx", locality: "Cambridge"}
    status: pass
    reason: People type postcodes without capitals or the space, and the shape rules expect both.
  - id: gb-dependent-locality
    raw: "5 Church Street, Headington, Oxford OX3 9DL"
    country: GB
    expect: {dependent_locality: "Headington", locality: "Oxford"}
    status: pass
    reason: Two place names in a row are the district and then the post town.
  - id: gb-house-name
    raw: "Rose Cottage, Back Lane, Kendal LA9 5ED"
    country: GB
    expect: {street: "Back Lane", locality: "Kendal"}
    absent: [house_number]
    status: known_fail
    reason: Many rural houses have a name and no number.
  - id: gb-street-without-type
    raw: "16 The Shambles, York YO1 7LZ"
    country: GB
    expect: {street: "The Shambles", locality: "York"}
    absent: [venue]
    status: pass
    reason: A street with an article and no type reads like a pub.
  - id: nl-postcode-letters
    raw: "Oudegracht 158, 3511 AZ Utrecht"
    country: NL
    expect: {postcode: "3511 AZ", locality: "Utrecht"}
    absent: [region]
    status: pass
    reason: The postcode's two letters are also a US state code.
  - id: nl-apostrophe-town
    raw: "Markt 1, 5211 JV 's-Hertogenbosch"
    country: NL
    expect: {postcode: "5211 JV", locality: "s-Hertogenbosch"}
    status: pass
    reason: The town opens with an apostrophe, which span trimming drops; the rest must stay whole.
  - id: nl-ordinal-street
    raw: "2e Jan Steenstraat 40, 1074 CP Amsterdam"
    country: NL
    expect: {street: "2e Jan Steenstraat", house_number: "40"}
    status: pass
    reason: The street opens with an ordinal that looks like a house number with a letter.
  - id: nl-year-street
    raw: "Plein 1944 12, 6511 JC Nijmegen"
    country: NL
    expect: {street: "Plein 1944", house_number: "12"}
    status: pass
    reason: A year ends the street's name, directly before the house number.
  - id: nl-postbus
    raw: "Postbus 350, 9700 AJ Groningen"
    country: NL
    expect: {po_box: "Postbus 350"}
    absent: [street, house_number]
    status: improvement_target
    reason: A Dutch box has exactly the shape of a street with a number.
  - id: es-floor-and-door
    raw: "Calle de Atocha, 27, 3º B, 28012 Madrid"
    country: ES
    expect: {house_number: "27", unit: "3º B"}
    status: improvement_target
    reason: Most Spanish flats are a floor and a door with no designator.
  - id: es-no-number
    raw: "Carretera de Ronda s/n, 29670 Marbella"
    country: ES
    expect: {postcode: "29670", locality: "Marbella"}
    absent: [unit, po_box]
    status: pass
    reason: The mark s/n says that there is no number, and its slash must not make a unit.
  - id: es-abbreviated-calle
    raw: "C/ Mayor 14, 34001 Palencia"
    country: ES
    expect: {street: "C/ Mayor", house_number: "14"}
    status: pass
    reason: C/ is the usual short form of Calle, and ends in punctuation.
  - id: es-province-in-brackets
    raw: "Avenida de Europa 9, 28224 Pozuelo de Alarcón (Madrid)"
    country: ES
    expect: {locality: "Pozuelo de Alarcón", region: "Madrid"}
    status: improvement_target
    reason: Correos puts the province in brackets after the town.
  - id: it-province-code
    raw: "Via Garibaldi 22, 20900 Monza MB"
    country: IT
    expect: {locality: "Monza", region: "MB"}
    status: improvement_target
    reason: Poste Italiane puts the province's code after the town without a comma.
  - id: it-roman-date
    raw: "Via XX Settembre 31, 16121 Genova"
    country: IT
    expect: {street: "Via XX Settembre", house_number: "31"}
    status: pass
    reason: Roman numerals in a street's name look like a region code.
  - id: it-slash-letter
    raw: "Corso Italia 18/A, 56125 Pisa"
    country: IT
    expect: {street: "Corso Italia", house_number: "18/A"}
    absent: [country, unit]
    status: pass
    reason: The street holds the country's name, and the number a slash.
  - id: no-gate
    raw: "Karl Johans gate 22, 0159 Oslo"
    country: "NO"
    expect: {street: "Karl Johans gate", house_number: "22"}
    absent: [unit]
    status: pass
    reason: Gate is Norwegian for street, and gate 22 is also an airport unit in English.
  - id: no-one-letter-town
    raw: "Moskenesveien 12, 8392 Å"
    country: "NO"
    expect: {postcode: "8392", locality: "Å"}
    status: pass
    reason: The whole name of the village is one letter.
  - id: no-adjacent-numbers
    raw: "Storgata 9 2609 Lillehammer"
    country: "NO"
    expect: {house_number: "9", postcode: "2609"}
    status: pass
    reason: Without a comma, a four-digit postcode directly follows the house number.
  - id: au-unit-slash
    raw: "4/27 Beach Road, Bondi Beach NSW 2026"
    country: AU
    expect: {unit: "4", house_number: "27", locality: "Bondi Beach"}
    status: known_fail
    reason: In Australia the number before the slash is the unit.
  - id: au-wa-not-washington
    raw: "90 High Street, Fremantle WA 6160"
    country: AU
    expect: {region: "WA", postcode: "6160"}
    status: pass
    reason: WA is also a US state, after which five digits would be expected.
  - id: pl-street-prefix
    raw: "ul. Długa 17, 31-147 Kraków"
    country: PL
    expect: {street: "ul. Długa", postcode: "31-147"}
    status: pass
    reason: The street opens with a lower-case abbreviation, and the postcode looks like a range.
  - id: pl-date-street
    raw: "ul. 3 Maja 12, 35-030 Rzeszów"
    country: PL
    expect: {street: "ul. 3 Maja", house_number: "12"}
    status: pass
    reason: Nearly every Polish town has a street whose name starts with a number.
  - id: ca-postcode
    raw: "301 Front St W, Toronto, ON M5V 2T6"
    country: CA
    expect: {street: "Front St W", region: "ON", postcode: "M5V 2T6"}
    absent: [unit]
    status: pass
    reason: Front is also a unit word, and the postcode alternates letters and digits.
  - id: ca-unit-hyphen
    raw: "12-845 Burrard St, Vancouver, BC V6Z 2K6"
    country: CA
    expect: {unit: "12", house_number: "845"}
    status: improvement_target
    reason: Canada Post puts the unit before a hyphen, where Queens has one house number.
  - id: ie-eircode
    raw: "14 Shop Street, Galway, H91 E2C3"
    country: IE
    expect: {locality: "Galway", postcode: "H91 E2C3"}
    status: pass
    reason: An Eircode has no fixed pattern of letters and digits in its second half.
  - id: se-spaced-postcode
    raw: "Drottninggatan 53, 111 21 Stockholm"
    country: SE
    expect: {house_number: "53", postcode: "111 21"}
    status: known_fail
    reason: A Swedish postcode is two numbers, either of which could be a house.
  - id: br-cep
    raw: "Rua Augusta, 1500, São Paulo - SP, 01304-001"
    country: BR
    expect: {house_number: "1500", locality: "São Paulo", region: "SP", postcode: "01304-001"}
    status: improvement_target
    reason: Brazil sets the number off with commas and joins town and state with a dash.
  - id: gr-greek-script
    raw: "Ερμού 25, 105 63 Αθήνα"
    country: GR
    expect: {street: "Ερμού", house_number: "25", postcode: "105 63", locality: "Αθήνα"}
    status: improvement_target
    reason: No lexicon knows these words, so only their order can give the tags.
  - id: bg-cyrillic-script
    raw: "ул. Шипка 6, 1504 София"
    country: BG
    expect: {street: "ул. Шипка", house_number: "6", locality: "София"}
    status: pass
    reason: Cyrillic text with a familiar layout shows whether the model reads position or only vocabulary.
