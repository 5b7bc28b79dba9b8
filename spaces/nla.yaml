# Where should the non-local blocks go, and with what channel ratio r?
name: nla
design: grid
reference: {attention: none}
vary:
  placement:
    one: [conv4_6]
    three: [conv3_4, conv4_5, conv4_6]
    five: [conv3_3, conv3_4, conv4_4, conv4_5, conv4_6]
  r: [4, 8, 16]
seeds: 3
