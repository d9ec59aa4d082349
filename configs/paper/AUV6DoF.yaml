# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: AUV6DoF
maximal: true
network:
  hidden: [128, 128, 128]
  beta: 10
search:
  method: stochastic_beam
  temperature: 0.08
  labels: 800000
  width: 800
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
  pde_weight: 0
  pde_states: 800000
refine:
  rounds: 0
validation:
  horizon: 4
  step: 0.005
