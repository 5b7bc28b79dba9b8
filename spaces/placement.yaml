# Which stage gains most from a non-local block?
name: placement
design: grid
reference: {attention: none}
vary:
  placement:
    conv2: [conv2_3]
    conv3: [conv3_4]
    conv4: [conv4_6]
    conv5: [conv5_3]
    paper: [conv3_4, conv4_5, conv4_6]
seeds: 3
