# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: DoubleIntegrator3D
maximal: true
network:
  hidden: [64, 64, 64, 64]
  beta: 10
search:
  method: stochastic_beam
  temperature: 0.05
  labels: 400000
  width: 600
  steps: 80
  step: 0.05
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: norm
  pde_states: 600000
refine:
  rounds: 0
validation:
  horizon: 5
  step: 0.005
