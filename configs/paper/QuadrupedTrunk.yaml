# The settings published for VertexCBF (Derajić, Bernhard, Hönig, CoRL 2026).
env: QuadrupedTrunk
maximal: true
network:
  hidden: [84, 84, 84, 84, 84]
  beta: 10
search:
  method: stochastic_beam
  temperature: 0.05
  labels: 600000
  width: 1000
  steps: 100
  step: 0.02
  lookahead: 0
train:
  steps: 10000
  batch: full
  optimizer: adam
  learning_rate: 1e-3
  drop_at: 8000
  loss: squared
  pde_weight: 0
  pde_states: 600000
refine:
  rounds: 0
validation:
  horizon: 3
  step: 0.002
