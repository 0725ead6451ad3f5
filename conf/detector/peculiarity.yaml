# The default for galaxies: combines a score for each kind of peculiarity.
name: peculiarity
_target_: anomaly.detectors.peculiarity.Peculiarity
kind: null # rank by this kind only, as set by kind=; null combines all
measures: null # rank by the sum of these measures instead, such as [tail,bend]
rarity: 2.0 # weight of neighbor_distance in the kind `other`; 0 disables it
colour: 6.0 # weight of colour_oddity in the kind `other`; 0 disables it
count: null # number of samples to flag; null is 2%
