# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: InvertedPendulum
maximal: true
network:
  hidden: [32, 32, 32, 32, 32]
  beta: 10
search:
  method: beam
  labels: 3600
  grid: true
  width: 500
  steps: 20
  step: 0.1
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 7000
  loss: squared
  pde_weight: norm
  pde_states: 10000
  pde_grid: true
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.01
