//! Which servers are trusted, and which certificate is shown to them, by the files in `certs.d`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use rustls_platform_verifier::Verifier;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5280::{ANY_EXTENDED_KEY_USAGE, ID_KP_SERVER_AUTH};
use x509_cert::ext::pkix::ExtendedKeyUsage;

use crate::disk::paths_in;
use crate::error::{Context, refuse};

#[derive(Debug)]
struct Trust {
    /// With none, any server will do.
    authorities: Option<Verifier>,
    /// The certificates in `certs.d`.
    listed: Vec<CertificateDer<'static>>,
    /// What could not be used there, which matters only if a server is then not trusted.
    passed_over: Vec<String>,
    schemes: Vec<SignatureScheme>,
}

pub(super) fn config(host: &str, insecure: bool) -> io::Result<ClientConfig> {
    // A program that uses this crate may have chosen a provider.
    #[allow(deprecated, reason = "ring has no post-quantum exchange, but builds anywhere")]
    let provider = CryptoProvider::get_default()
        .map_or_else(|| Arc::new(rustls::crypto::ring::default_provider()), Arc::clone);
    let (mut listed, mut passed_over) = (Vec::new(), Vec::new());
    let files = files_for(host, &mut passed_over)?;
    let ending_in =
        |end: &'static str| files.iter().filter(move |path| path.extension() == Some(end.as_ref()));
    for path in ending_in("crt") {
        let certificates = certificates_in(path)?;
        if certificates.is_empty() {
            passed_over.push(format!("{path:?} has no PEM certificate"));
        }
        // The verifier would refuse it too, but without naming the file.
        if RootCertStore::empty().add_parsable_certificates(certificates.clone()).1 > 0 {
            return Err(refuse("a certificate in it is damaged; replace the file")).at(path);
        }
        listed.extend(certificates);
    }
    let authorities =
        (!insecure).then(|| Verifier::new_with_extra_roots(listed.clone(), provider.clone()));
    let authorities = authorities.transpose().map_err(refuse).about(
        "cannot set up TLS; install ca-certificates, or point SSL_CERT_FILE at a certificate",
    )?;
    let schemes = provider.signature_verification_algorithms.supported_schemes();
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(refuse)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trust {
            authorities,
            listed,
            passed_over,
            schemes,
        }));
    let Some(path) = ending_in("cert").next() else { return Ok(builder.with_no_client_auth()) };
    let key = key_in(&path.with_extension("key"))
        .about(format_args!("the client certificate {path:?} needs its key"))?;
    builder.with_client_auth_cert(certificates_in(path)?, key).map_err(refuse).at(path)
}

fn files_for(host: &str, passed_over: &mut Vec<String>) -> io::Result<Vec<PathBuf>> {
    let own = env::home_dir().map(|home| home.join(".config/containers"));
    let mut files = Vec::new();
    for folder in own.into_iter().chain(["/etc/containers", "/etc/docker"].map(PathBuf::from)) {
        match paths_in(&folder.join("certs.d").join(host)) {
            Ok(mut paths) => {
                paths.sort();
                files.extend(paths);
            }
            // Docker often closes its folder to all but root, and skopeo goes on without it.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::PermissionDenied | ErrorKind::NotADirectory
                ) =>
            {
                passed_over.push(error.to_string());
            }
            Err(error) => return Err(error),
        }
    }
    Ok(files)
}

fn certificates_in(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let text = fs::read(path).at(path)?;
    let certificates = CertificateDer::pem_slice_iter(&text).collect::<Result<_, _>>();
    certificates.map_err(|_| refuse("it is not PEM")).at(path)
}

fn key_in(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(&fs::read(path).at(path)?);
    key.map_err(|_| refuse("it is not a PEM key without a passphrase")).at(path)
}

/// A listed certificate needs no issuer, and may call itself an authority, as one made by
/// `openssl req -x509` does. Its name, dates and purpose still count, as they do in Go.
fn check_listed(
    der: &CertificateDer<'_>,
    name: &ServerName<'_>,
    now: UnixTime,
) -> Result<(), Error> {
    verify_server_name(&ParsedCertificate::try_from(der)?, name)?;
    let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    let fields = certificate.tbs_certificate();
    if now.as_secs() < fields.validity().not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now.as_secs() > fields.validity().not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired.into());
    }
    let serves = |purpose| [ID_KP_SERVER_AUTH, ANY_EXTENDED_KEY_USAGE].contains(purpose);
    match &fields.get_extension().map_err(|_| CertificateError::BadEncoding)? {
        Some((_, ExtendedKeyUsage(purposes))) if !purposes.iter().any(serves) => {
            Err(CertificateError::InvalidPurpose.into())
        }
        _ => Ok(()),
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(authorities) = &self.authorities else {
            return Ok(ServerCertVerified::assertion());
        };
        authorities.verify_server_cert(own, chain, name, ocsp, now).or_else(|error| {
            if self.listed.iter().any(|listed| listed == own) {
                return check_listed(own, name, now).map(|()| ServerCertVerified::assertion());
            }
            self.passed_over.iter().for_each(|cause| tracing::warn!("{cause}"));
            Err(error)
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match &self.authorities {
            Some(verifier) => verifier.verify_tls12_signature(message, own, signature),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match &self.authorities {
            Some(verifier) => verifier.verify_tls13_signature(message, own, signature),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.schemes.clone()
    }
}
