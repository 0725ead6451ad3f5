# The default for sky maps: the significance of a peak over its background.
name: significance
_target_: anomaly.detectors.significance.Significance
threshold: null # flag significances above this value; null uses false_alarms
false_alarms: null # flag candidates with at most this many false alarms; null is 1, or the top 2% without null simulations
null_skies: 1 # number of null simulations that calibrate `false_alarms`; multiscale adds more if they are cheap
