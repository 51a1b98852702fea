format: 1
examples:
  - {id: first, raw: "1 Mill Lane, Stowe 05672", country: US, expect: {postcode: "05672"}, absent: [unit], status: pass, reason: A postcode keeps its zero.}
