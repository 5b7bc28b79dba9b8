# How narrow can the non-local blocks be?
name: r
design: grid
vary:
  r: [1, 2, 4, 8, 16, 32]
seeds: 3
