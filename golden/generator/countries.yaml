# How each country writes its addresses. A mapping gives choices with their weights.
# In patterns, 0-9 stand for themselves, # for any digit, % for 1-9, ? for a capital from A to D, and @ for a postcode letter.
# An address is written as a line (`lines`, `unit_lines` or a box) and then one of `places`.
# `abbreviations` are regular expressions; `dots` is the share of abbreviated rows that keep the full stop.
US:
  names: [USA, United States, US]
  numbers: {"%#": 2, "%##": 5, "%###": 5, "1####": 1}
  lines: {"{house_number} {street}": 1}
  unit_lines: {"{house_number} {street} {unit}": 5, "{house_number} {street}, {unit}": 4, "{unit}, {house_number} {street}": 1}
  places:
    "{locality}, {region} {postcode}": 12
    "{locality} {region} {postcode}": 2
    "{locality}, {region}": 3
    "{locality}, {region}, {postcode}": 1
    "{locality} {postcode}": 0.5
  units: {"Apt %": 3, "Apt %?": 3, "Apt. %0%": 1, "Apartment %#": 1, "Suite %00": 3, "Ste %#0": 2, "Unit %#": 2, "Unit ?": 1,
          "Floor %": 1, "Rm %0%": 0.5, "Bldg ?": 0.5, "Lot %#": 0.5}
  boxes: {PO Box: 6, P.O. Box: 3, Box: 1, Post Office Box: 0.5, P O Box: 0.5}
  venues: ["{} Dental", "{} Elementary School", "{} Hardware", "{} Memorial Library", "{} Auto Repair"]
  abbreviations: {'\bStreet\b': St., '\bAvenue\b': Ave., '\bRoad\b': Rd., '\bDrive\b': Dr., '\bLane\b': Ln., '\bCourt\b': Ct.,
                  '\bCircle\b': Cir., '\bPlace\b': Pl., '\bBoulevard\b': Blvd., '\bParkway\b': Pkwy., '\bTerrace\b': Ter.,
                  '\bHighway\b': Hwy., '\bTrail\b': Trl., '\bNorth\b': N., '\bSouth\b': S., '\bEast\b': E., '\bWest\b': W.,
                  '\bNorthwest\b': NW, '\bNortheast\b': NE, '\bSouthwest\b': SW, '\bSoutheast\b': SE}
  abbreviated: 0.6
  dots: 0.15
  street_types: {"{} Street": 8, "{} Avenue": 6, "{} Road": 5, "{} Drive": 4, "{} Lane": 2, "{} Boulevard": 1, "{} Court": 1, "{} Way": 1}
FR:
  names: [France]
  numbers: {"%": 6, "%#": 10, "1##": 2, "% bis": 0.6, "%# bis": 0.6, "%# ter": 0.2}
  lines: {"{house_number} {street}": 14, "{house_number}, {street}": 3, "{street}": 1}
  unit_lines: {"{unit}, {house_number} {street}": 2, "{house_number} {street}, {unit}": 1}
  places: {"{postcode} {locality}": 16, "{locality}": 2, "{postcode} {locality} {cedex}": 1}
  units: {"Appartement %#": 2, "Appt %#": 2, "Apt %": 1, "Bâtiment ?": 1}
  boxes: {BP: 6, B.P.: 2, Boîte Postale: 1}
  venues: ["Boulangerie {}", "Garage {}", "Cabinet {}", "Pharmacie {}"]
  abbreviations: {'^Avenue\b': Av., '^Boulevard\b': Bd, '^Place\b': Pl., '^Impasse\b': Imp., '^Route\b': Rte}
  dots: 0.5
  street_types: {"Rue {}": 10, "rue {}": 6, "Avenue {}": 3, "avenue {}": 1, "Boulevard {}": 1, "Chemin {}": 2, "Impasse {}": 2,
                 "Allée {}": 1.5, "Place {}": 1, "Route {}": 1}
DE:
  names: [Deutschland, Germany]
  numbers: {"%": 6, "%#": 10, "1##": 2, "%a": 0.7, "%#a": 0.7, "%# b": 0.3, "12-14": 0.1, "3-5": 0.1}
  lines: {"{street} {house_number}": 24, "{street}": 1}
  places: {"{postcode} {locality}": 8, "{locality}": 1}
  boxes: {Postfach: 1}
  venues: ["Bäckerei {}", "Autohaus {}", "{} GmbH", "Praxis Dr. {}"]
  abbreviations: {'straße$': str., 'Straße$': Str.}
GB:
  names: [United Kingdom, UK]
  numbers: {"%": 5, "%#": 10, "1##": 2, "%#A": 0.6, "%a": 0.4}
  lines: {"{house_number} {street}": 24, "{street}": 1}
  unit_lines: {"{unit}, {house_number} {street}": 1}
  places: {"{locality}, {postcode}": 6, "{locality} {postcode}": 7, "{locality}": 2}
  postcode: "{} %@@"
  units: {"Flat %": 6, "Flat 1#": 2, "Flat ?": 1, "Unit %": 2, "Apartment %#": 1}
  boxes: {PO Box: 5, P.O. Box: 1}
  venues: ["The {} Arms", "{} Primary School", "{} Motors Ltd", "{} Surgery"]
  abbreviations: {'Road$': Rd., 'Street$': St., 'Avenue$': Ave., 'Lane$': Ln., 'Drive$': Dr.}
  dots: 0.1
  street_types: {"{} Road": 10, "{} Street": 4, "{} Lane": 3, "{} Close": 3, "{} Avenue": 3, "{} Drive": 2, "{} Way": 1,
                 "{} Crescent": 1, "{} Gardens": 1, "{} Terrace": 1, "{} Grove": 1}
NL:
  names: [Nederland, Netherlands]
  numbers: {"%": 5, "%#": 10, "1##": 3, "%#?": 1, "%a": 0.5}
  lines: {"{street} {house_number}": 24, "{street}": 1}
  places: {"{postcode} {locality}": 12, "{postcode}, {locality}": 1, "{locality}": 2}
  postcode: "{} @@"
  boxes: {Postbus: 1}
  venues: ["Bakkerij {}", "{} B.V.", "Garage {}", "Café {}"]
  abbreviations: {'straat$': str., '^Burgemeester\b': Burg., '^Sint\b': St.}
  abbreviated: 0.1
ES:
  names: [España, Spain]
  numbers: {"%": 7, "%#": 10, "1##": 2}
  lines: {"{street}, {house_number}": 12, "{street} {house_number}": 10, "{street}": 1}
  unit_lines: {"{street}, {house_number}, {unit}": 1, "{street} {house_number}, {unit}": 1}
  places: {"{postcode} {locality}": 10, "{postcode} {locality}, {region}": 3, "{postcode} {locality} ({region})": 3, "{locality}": 2}
  units: {"%º ?": 4, "%º Izq.": 1, "%º Dcha.": 1, "Piso %": 1, "Local %": 1}
  boxes: {Apartado de Correos: 2, Apartado: 2, Apdo.: 1}
  venues: ["Farmacia {}", "Talleres {}", "Bar {}", "{} S.L."]
  abbreviations: {'^Calle\b': C/, '^Avenida\b': Avda., '^Plaza\b': Pza., '^Carretera\b': Ctra.}
  street_types: {"Calle {}": 14, "Avenida {}": 3, "Plaza {}": 2, "Paseo {}": 1}
IT:
  names: [Italia, Italy]
  numbers: {"%": 6, "%#": 10, "1##": 3, "%#/?": 0.7, "%?": 0.4}
  lines: {"{street} {house_number}": 12, "{street}, {house_number}": 10, "{street}": 1}
  unit_lines: {"{street} {house_number}, {unit}": 1}
  places: {"{postcode} {locality} {region}": 6, "{postcode} {locality} ({region})": 5, "{postcode} {locality}": 6, "{locality}": 2}
  units: {"Interno %": 2, "int. %": 2, "Scala ?": 1}
  boxes: {Casella Postale: 2, C.P.: 1}
  venues: ["Farmacia {}", "Trattoria {}", "Studio {}", "{} S.r.l."]
  abbreviations: {'^Viale\b': V.le, '^Piazza\b': P.za, '^Corso\b': C.so}
  street_types: {"Via {}": 16, "Viale {}": 2, "Piazza {}": 2, "Corso {}": 1, "Vicolo {}": 0.5, "Largo {}": 0.5}
"NO":
  names: [Norge, Norway]
  numbers: {"%": 7, "%#": 10, "1##": 1, "%?": 1.5, "%#?": 1.5}
  lines: {"{street} {house_number}": 24, "{street}": 1}
  places: {"{postcode} {locality}": 8, "{locality}": 1}
  boxes: {Postboks: 4, Pb.: 1}
  venues: ["{} Bygg AS", "{} Bakeri", "{} Regnskap AS"]
  abbreviations: {'veien$': vn., ' gate$': ' gt.'}
  abbreviated: 0.1
  street_types: {"{} vei": 3, "{} gate": 3, "{} plass": 0.4}
AU:
  names: [Australia]
  numbers: {"%": 5, "%#": 10, "%##": 4, "%#A": 0.6}
  lines: {"{house_number} {street}": 24, "{street}": 1}
  unit_lines: {"{unit}/{house_number} {street}": 1}
  places: {"{locality} {region} {postcode}": 12, "{locality}, {region} {postcode}": 3, "{locality} {region}": 2, "{locality} {postcode}": 1}
  units: {"%": 3, "1#": 1, "Unit %": 2}
  boxes: {PO Box: 6, P.O. Box: 1, Locked Bag: 1}
  venues: ["{} Plumbing Pty Ltd", "{} Medical Centre", "{} Hotel"]
  abbreviations: {'Road$': Rd., 'Street$': St., 'Avenue$': Ave., 'Drive$': Dr., 'Crescent$': Cres., 'Parade$': Pde., 'Court$': Ct.}
  abbreviated: 0.45
  dots: 0.05
  street_types: {"{} Street": 10, "{} Road": 6, "{} Avenue": 3, "{} Drive": 2, "{} Crescent": 1.5, "{} Court": 1.5, "{} Parade": 1, "{} Place": 1}
PL:
  names: [Polska, Poland]
  numbers: {"%": 7, "%#": 10, "1##": 2, "%#?": 1, "%a": 1}
  lines: {"{street} {house_number}": 24, "{street}": 1}
  unit_lines: {"{street} {house_number} {unit}": 1}
  places: {"{postcode} {locality}": 8, "{locality}": 1}
  units: {"m. %": 2, "m. %#": 2, "lok. %": 2}
  boxes: {skr. poczt.: 1, Skrytka pocztowa: 1}
  venues: ["Piekarnia {}", "Kancelaria {}", "Auto Serwis {}"]
  street_types: {"ul. {}": 10, "{}": 8, "al. {}": 0.5, "ulica {}": 0.5}
