# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: DynamicUnicycle
maximal: true
network:
  hidden: [64, 64, 64, 64]
  beta: 10
search:
  method: beam
  labels: 600000
  width: 1000
  steps: 50
  step: 0.1
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 7000
  loss: squared
  pde_weight: 0.6
  pde_states: 1000000
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.01
