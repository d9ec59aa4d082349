# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: DoubleIntegrator1D
maximal: true
network:
  hidden: [32, 32, 32, 32]
  beta: 1
search:
  method: stochastic_beam
  temperature: 0.05
  labels: 2500
  grid: true
  width: 1500
  steps: 40
  step: 0.1
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: 0.9
  pde_states: 10000
refine:
  rounds: 0
validation:
  horizon: 4
  step: 0.01
