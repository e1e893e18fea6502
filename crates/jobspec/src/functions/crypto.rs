//! Hashes, UUIDs and decryption.

use base64::prelude::{BASE64_STANDARD, Engine};
use rsa::pkcs1::DecodeRsaPrivateKey;
use rsa::{Pkcs1v15Encrypt, PrivateKey};
use sha2::Digest;
use uuid::Uuid;

use super::{Arguments, Function};
use crate::error::Outcome;
use crate::value::Value;

/// Each step doubles the time, and this one takes about a second.
const MAX_BCRYPT_COST: u32 = 14;
/// Enough for 8,192 bits.
const MAX_KEY_BYTES: usize = 8 << 10;
/// What one round of bcrypt, and one decryption, cost of the evaluator's budget.
const BCRYPT_ROUND_WEIGHT: usize = 4 << 10;
const RSA_WEIGHT: usize = 2 << 20;

pub(super) const FUNCTIONS: &[Function] = &[
    ("bcrypt", 1..=2, bcrypt),
    ("md5", 1..=1, hash::<md5::Md5>),
    ("rsadecrypt", 2..=2, rsadecrypt),
    ("sha1", 1..=1, hash::<sha1::Sha1>),
    ("sha256", 1..=1, hash::<sha2::Sha256>),
    ("sha512", 1..=1, hash::<sha2::Sha512>),
    ("uuidv4", 0..=0, |_| {
        Ok(Value::text(&Uuid::new_v4().to_string()))
    }),
    ("uuidv5", 2..=2, uuidv5),
];

fn hash<D: Digest>(args: &Arguments<'_>) -> Outcome<Value> {
    args.map_text(|text| {
        D::digest(text)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect::<String>()
    })
}

fn bcrypt(args: &Arguments<'_>) -> Outcome<Value> {
    let asked = (args.len() > 1).then(|| args.integer(1)).transpose()?;
    let cost = u32::try_from(asked.filter(|cost| *cost >= 4).unwrap_or(10)).unwrap_or(u32::MAX);
    if cost > MAX_BCRYPT_COST {
        return Err(args.reject(1, format!("the cost may be at most {MAX_BCRYPT_COST}")));
    }
    args.charge(BCRYPT_ROUND_WEIGHT << cost)?;
    let hash = bcrypt::non_truncating_hash_with_result(&*args.text(0)?, cost)
        .map_err(|error| args.reject(0, error))?;
    Ok(Value::text(&hash.format_for_version(bcrypt::Version::TwoA)))
}

fn uuidv5(args: &Arguments<'_>) -> Outcome<Value> {
    let namespace = match &*args.text(0)? {
        "dns" => Uuid::NAMESPACE_DNS,
        "url" => Uuid::NAMESPACE_URL,
        "oid" => Uuid::NAMESPACE_OID,
        "x500" => Uuid::NAMESPACE_X500,
        other => other
            .parse()
            .map_err(|_| args.reject(0, "the namespace must be dns, url, oid, x500 or a UUID"))?,
    };
    Ok(Value::text(
        &Uuid::new_v5(&namespace, args.text(1)?.as_bytes()).to_string(),
    ))
}

fn rsadecrypt(args: &Arguments<'_>) -> Outcome<Value> {
    args.charge(RSA_WEIGHT)?;
    let encoded = args.text(0)?.replace(['\r', '\n'], "");
    let ciphertext = BASE64_STANDARD
        .decode(encoded)
        .map_err(|_| args.reject(0, "this is not base64"))?;
    let key = Some(args.text(1)?)
        .filter(|pem| pem.len() <= MAX_KEY_BYTES)
        .and_then(|pem| PrivateKey::from_pkcs1_pem(pem.trim()).ok())
        .ok_or_else(|| args.reject(1, "this is not an unencrypted RSA PRIVATE KEY in PEM form"))?;
    let plain = key
        .decrypt(Pkcs1v15Encrypt, &ciphertext)
        .map_err(|error| args.fail(error))?;
    Ok(Value::text(&String::from_utf8_lossy(&plain)))
}
