"""`decode="gpu"`: workers send files and boxes, and the device decodes, crops and mixes."""
