"""Keras 3, on any backend: KERAS_BACKEND=jax python train_keras.py"""

import keras

import h5feed.keras

keras.utils.set_random_seed(0)

train = h5feed.open("patterns.h5", items="/train")
test = h5feed.open("patterns.h5", items="/test")

model = keras.Sequential(
    [
        keras.layers.Rescaling(1 / 128, offset=-1),
        keras.layers.Flatten(),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])

model.fit(
    h5feed.keras.Loader(train, batch_size=64, x="images", y="labels", shuffle=True),
    validation_data=h5feed.keras.Loader(test, batch_size=64, x="images", y="labels"),
    epochs=3,
    verbose=2,
)

# Without `shuffle`, predictions come in the dataset's order.
guesses = model.predict(h5feed.keras.Loader(test, batch_size=64, x="images"), verbose=0).argmax(1)
print(f"{sum(guesses == test[:]['labels'])} of {len(test)} test images are right")
