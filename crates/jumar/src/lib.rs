//! An inference server for language and vision-language models.
