# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: DoubleIntegrator2D
maximal: true
network:
  hidden: [32, 32, 32, 32, 32]
  beta: 10
search:
  method: branch_and_bound
  passes: 3
  labels: 300000
  width: 1000
  steps: 100
  step: 0.05
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 7000
  loss: squared
  pde_weight: norm
  pde_states: 600000
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.01
