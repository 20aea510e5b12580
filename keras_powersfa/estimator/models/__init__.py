"""The Keras models of the estimators.

Layers with weights have fixed names, because TensorFlow never frees the kernel that it creates
for each new name.
"""
