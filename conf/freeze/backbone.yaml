name: backbone
until_epoch: null # for ever
