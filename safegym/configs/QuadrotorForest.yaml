plot: {axes: [pz, vz]}
