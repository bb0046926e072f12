# The class folders, or unlabelled images, at data.root; without one, generated textures.
name: images
root: null
generated: {train_images: 1800, val_images: 300}
