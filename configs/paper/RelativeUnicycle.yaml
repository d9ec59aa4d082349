# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: RelativeUnicycle
maximal: true
network:
  hidden: [32, 32, 32, 32, 32]
  beta: 10
search:
  method: beam
  labels: 1000000
  width: 1000
  steps: 50
  step: 0.1
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: 0.3
  pde_states: 2000000
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.005
