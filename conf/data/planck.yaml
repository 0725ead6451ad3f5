# The sky paper's seven Planck maps, downloaded on first use.
defaults: [sky, _self_]
name: planck
_target_: anomaly.sky.planck.PlanckData

folder: null # directory that holds or receives the files (11 GB); null uses the cache
base_url: null # URL of a mirror of IRSA's PR2 directory
