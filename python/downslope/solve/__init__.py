"""The parts of `minimize`, `train` and `Monitor`. Import those from `downslope` itself."""
